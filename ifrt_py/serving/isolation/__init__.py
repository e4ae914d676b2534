"""Shows that a request's answer depends neither on its neighbours nor on padding.

A program is run on symbols in place of data, once for the request alone and once in company. Each
element comes out as a hash of how it was computed, so where the hashes agree, the elements agree
for any data, however rare. `terms` and `values` say what such a run works on, `algebra` has the
operations, `stablehlo` and `onnx` turn a program's ops into those, and `rows` and `proof` ask the
questions: about neighbours, and about padding.
"""
