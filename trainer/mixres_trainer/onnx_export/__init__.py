"""Exporting a trained classifier as one ONNX file that takes every batch size and resolution.

Read `graph` first: it traces the model, makes an ARRN skip levels, and checks the file against torch. `int8` then
quantises a traced graph, and measures whether the result is worth keeping.
"""
