"""LAYERWATCH_SERVER=local uvicorn --app-dir examples inference_service:app

curl -H 'X-Request-Id: 8812' -H 'Content-Type: image/jpeg' --data-binary @cat.jpg localhost:8000
"""

import io
from contextlib import asynccontextmanager
from typing import Annotated

import numpy as np
import torch
from fastapi import Body, FastAPI, Header
from PIL import Image
from transformers import AutoModelForImageClassification

import layerwatch

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@asynccontextmanager
async def lifespan(app):
    # Here, and not at import, so that each forked worker has a run.
    with layerwatch.watch(model, mode="serve", name="resnet-50", project="examples") as run:
        app.state.run = run
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/")
def classify(
    image: Annotated[bytes, Body(media_type="image/*")],
    x_request_id: Annotated[str | None, Header()] = None,
):
    pixels = torch.tensor(np.array(Image.open(io.BytesIO(image)).convert("RGB").resize((224, 224))))
    batch = ((pixels / 255 - MEAN) / STD).permute(2, 0, 1)[None]
    with torch.inference_mode(), app.state.run.label(x_request_id):
        logits = model(batch).logits
    return {"label": model.config.id2label[int(logits.argmax())], "run": app.state.run.id}
