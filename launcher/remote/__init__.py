"""Does a command on another machine through ssh. `far_end/` is what runs over there."""
