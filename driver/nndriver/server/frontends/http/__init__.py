"""The REST form of the Open Inference Protocol, on aiohttp."""
