"""The HAL's model: operands, operations and subgraphs."""
