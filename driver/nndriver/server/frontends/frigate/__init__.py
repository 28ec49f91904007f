"""A detector for the `zmq` plug-in of Frigate, the video recorder."""
