"""A transformers pipeline behind FastAPI. It knows nothing of ifrt-py."""

import asyncio
import time

import torch
from fastapi import FastAPI
from transformers import pipeline

# On a busy host several threads wait for each other, and a short input takes as long as a long one.
torch.set_num_threads(1)
classify = pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
app = FastAPI()


@app.get("/pool/{text}")
def in_a_thread(text: str, times: int = 1):
    return classify(f"{text} " * times)


@app.get("/executor/{text}")
async def in_an_executor(text: str):
    return await asyncio.get_running_loop().run_in_executor(None, classify, text)


async def export():
    time.sleep(1)  # planted


is_waiting = asyncio.Event()


@app.get("/wait")
async def wait():
    is_waiting.set()
    await asyncio.sleep(0.3)


@app.get("/once-waiting")
async def once_waiting():
    await is_waiting.wait()
    await export()
