"""Reading, importing and writing .tflite files."""
