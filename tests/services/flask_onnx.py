"""An `InferenceSession` behind Flask. It knows nothing of ifrt-py."""

import time

import flask
import numpy as np
import onnx.parser
import onnxruntime

MODEL = """<ir_version: 9, opset_import: ["": 20]>
spin (float[N, 64] x, int64 rounds) => (float[N, 64] y) {
    y = Loop<body = step (int64 i, bool go, float[N, 64] v) => (bool on, float[N, 64] w) {
        on = Identity(go)  w = Tanh(v)
    }>(rounds, "", x)
}"""

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString(), options)
app = flask.Flask(__name__)


@app.get("/spin/<int:rounds>")
def spin(rounds):
    time.sleep(float(flask.request.args.get("lookup", 0)))  # planted
    inputs = {"x": np.ones((4096, 64), np.float32), "rounds": np.array(rounds)}
    return {"mean": float(session.run(None, inputs)[0].mean())}
