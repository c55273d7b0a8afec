"""Every automatic choice of an engine, made once and with its reason."""
