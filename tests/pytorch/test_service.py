"""`ifrt record` on a transformers pipeline under uvicorn."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ifrt_profiling
from recorded_servers import Server

pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.model]


def test_its_requests_are_explained_and_billed(tmp_path):
    with Server(tmp_path, "fastapi_pipeline.py", "uvicorn app:app --fd {}") as server:
        for _ in range(10):
            assert server.get("/pool/wonderful")[0]["label"] == "POSITIVE"
        assert server.get("/executor/awful", "executor", "globex")[0]["label"] == "NEGATIVE"
        server.get("/pool/long?times=400", "long")
        with ThreadPoolExecutor() as pool:
            culprit = pool.submit(server.get, "/once-waiting", "culprit", "globex")
            server.get("/wait", "victim"), culprit.result()
    assert "Traceback" not in server.errors and "ran nothing" not in server.errors

    loaded = ifrt_profiling.load(*tmp_path.glob("ledger*"))
    (record,) = loaded.records("executor")
    assert record.executable == "DistilBertForSequenceClassification"
    assert (record.input_shapes[0], record.custom_options["route"]) == ((1, 3), "/executor/{text}")
    assert loaded.summary()["globex"].total_ns == record.run_ns > 0
    assert "got [1, 402], not [1, 3]" in server.ifrt("explain", "--key", "long")
    said = server.ifrt("explain", "--key", "victim")
    assert f"Request culprit (tenant globex) blocked the loop at {server.planted}." in said
    (first, *_) = json.loads(server.ifrt("explain", "--key", "culprit", "--json"))["host_causes"]
    assert (first["cause"], first["location"]) == ("blocked", server.planted)
    assert [sorted(each.versions) for each in loaded.writers] == [["ifrt-py", "python", "torch"]]
