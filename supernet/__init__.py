"""Turn a module into a supernet, and a supernet into narrower modules. Internal to CafeNet."""
