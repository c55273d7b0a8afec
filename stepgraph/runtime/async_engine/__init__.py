"""An engine in a process of its own, so that its step loop shares no GIL with an event loop."""
