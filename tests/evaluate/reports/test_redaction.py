import shlex

import pytest

from peft_materialize.evaluate.reports.redaction import command_without_secrets

SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    "command",
    [
        f"eval --api-key {SECRET}",
        f"eval --api-key='two {SECRET}'",
        f"eval --password 'two {SECRET}'",
        f"lm_eval --model_args model=m,auth_token={SECRET},num_concurrent=3",
        f"env OPENAI_API_KEY={SECRET} eval",
        f"sh -c 'HF_TOKEN=\"{SECRET}\" eval --key {SECRET}'",
        f"curl -H 'Authorization: Bearer {SECRET}'",
        f"curl -H 'x-api-key: {SECRET}'",
        f"curl -u me:{SECRET}",
        f"""eval --judge '{{"api_key": "{SECRET}"}}'""",
        f"eval --url https://me:{SECRET}@judge.example/v1",
        f"eval --url 'https://judge.example/v1?a=1&sig={SECRET}'",
        f"eval hf_{SECRET}",
        "eval the-judges-own-word",
    ],
)
def test_a_secret_is_removed(command, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "the-judges-own-word")
    shown = command_without_secrets(shlex.split(command))
    assert "***" in shown and SECRET not in shown and "own-word" not in shown


def test_settings_that_only_sound_secret_stay():
    command = "lm_eval --model_args tokenizer={tokenizer},add_bos_token=True,max_tokens=9 --api-key-var VLLM_API_KEY"
    assert command_without_secrets(command.split()) == command
