"""The program that hosts an environment. It runs under the environment's own interpreter, from Python 3.10 on.

That interpreter lacks rollout_farm, so these modules import only each other, `process/rpc.py`, verifiers and what
verifiers needs.
"""
