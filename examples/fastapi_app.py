"""A route of your own, beside the OpenAI API under /llm/v1. Both share one batch."""

import uvicorn
from fastapi import FastAPI

import spurdog

manager = spurdog.SystemManager()
llm = spurdog.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", manager=manager)

app = FastAPI(lifespan=manager.lifespan)  # Closes the model when the app stops.
app.mount("/llm", spurdog.create_app(llm))


@app.get("/capital/{country}")
async def capital(country: str) -> dict[str, str]:
    result = await llm.achat(f"What is the capital of {country}?", temperature=0, max_tokens=16)
    return {"answer": result.text}


if __name__ == "__main__":
    uvicorn.run(app)
