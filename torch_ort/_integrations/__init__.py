"""What adapts other libraries to the device."""
