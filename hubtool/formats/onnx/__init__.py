"""ONNX, for onnxruntime, transformers.js and sentence-transformers."""
