"""Llama, GPT-2 and BERT, written for one device."""

from meshloom.models._bert import BERT
from meshloom.models._gpt2.model import GPT2
from meshloom.models._llama.model import Llama
from meshloom.models._load import load
from meshloom.models._lora import LoRA
from meshloom.models._quantize import quantize
from meshloom.models._save import save

__all__ = ["BERT", "GPT2", "Llama", "LoRA", "load", "quantize", "save"]
