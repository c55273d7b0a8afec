"""The start and end of a step: building its inputs on the device, and committing its tokens."""
