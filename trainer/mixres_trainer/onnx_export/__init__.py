"""From a trained model to one ONNX file for every size."""
