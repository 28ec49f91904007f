"""The calls of `driver.proto`, whichever transport brought them."""
