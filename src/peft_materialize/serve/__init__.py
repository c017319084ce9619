"""A merge inside a running server.

Start with `merges.py`, which describes a merge as plain values, and `client.py`, which asks a server to swap to one.
`weights.py` computes the tensors, `proof.py` shows that they landed, and `verification.py` compares a server's answers
with the trainer's. The files here would serve any engine. `vllm/` holds what is particular to vLLM.
"""
