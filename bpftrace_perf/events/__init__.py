"""From an event's name to the attributes that open it on this machine."""
