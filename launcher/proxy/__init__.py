"""Describes communication proxies: what each rank would send, as plain data. `worker/proxy.py` plays them."""
