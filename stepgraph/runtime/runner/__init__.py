"""The model runner, and the state that it keeps on the device."""
