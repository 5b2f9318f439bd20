"""Communication proxies: what each rank would send, as plain data. `worker/proxy.py` plays it."""
