"""How far one model is from another, such as a quantized one from its original."""
