"""Runtime support shared by all networks: devices, inference optimization, weight files and ONNX Runtime."""
