"""The HAL's model, and the formats that it is read from."""
