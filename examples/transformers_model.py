"""Speeds up a transformers model in one line. The argument, if any, is a Hub id or a folder."""

import logging
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import infini

logging.basicConfig(format="%(message)s")
logging.getLogger("infini").setLevel(logging.INFO)  # Shows what is replaced, and what is left.

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = infini.accelerate(AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"))

prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
