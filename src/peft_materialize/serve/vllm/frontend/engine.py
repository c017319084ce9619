"""The ways to run vLLM under which a swap would not be exact, or not safe."""

from typing import Any

from peft_materialize.serve.refusals import RestartNeeded


def refuse_unswappable(config: Any) -> None:
    """Raise `RestartNeeded` if a vLLM with this `VllmConfig` cannot swap."""
    quantization = config.model_config.quantization
    if quantization:
        raise RestartNeeded(f"vLLM serves a model quantized with {quantization}")
    if config.offload_config.offload_backend == "prefetch" or config.offload_config.prefetch.offload_group_size:
        raise RestartNeeded("vLLM prefetches offloaded layers, and would go on reading its copy of the old weights")
    connectors = _connectors_without_reset(config.kv_transfer_config)
    if connectors:
        raise RestartNeeded(f"the KV connector {connectors[0]} cannot forget the old weights' entries")
    if getattr(config.ec_transfer_config, "ec_connector", None):
        raise RestartNeeded("the encoder cache's connector cannot forget the old weights' entries")


def _connectors_without_reset(transfer_config: Any) -> list[str]:
    """Return the KV connectors whose cache cannot be cleared. vLLM would report success for them."""
    if transfer_config is None or not transfer_config.kv_connector:
        return []
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    if KVConnectorFactory.get_connector_class(transfer_config).reset_cache is KVConnectorBase_V1.reset_cache:
        return [transfer_config.kv_connector]
    parts = transfer_config.kv_connector_extra_config.get("connectors", [])  # of a MultiConnector
    return [name for part in parts for name in _connectors_without_reset(type(transfer_config)(**part))]


def weights_stay_put(config: Any) -> bool:
    """Return whether the workers are sure to hold what we loaded last, so that a swap may leave the rest alone."""
    from vllm import envs

    return not (
        envs.VLLM_SERVER_DEV_MODE
        or config.model_config.enable_sleep_mode
        or config.weight_transfer_config
        or config.lora_config
        or config.parallel_config.enable_eplb
    )
