"""Importing this module makes "ort" a PyTorch device, and the process's accelerator.

From then on `backward()` fails on plain CUDA tensors in this process, because autograd allows one
kind of accelerator.
"""

from torch_ort._claim import claim

claim()
