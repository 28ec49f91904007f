"""From a graph to a plan: fusion, memory layout and launches. It needs no device."""
