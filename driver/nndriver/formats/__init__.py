"""The model that users hold, and the formats that it is read from."""
