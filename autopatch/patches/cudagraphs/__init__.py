"""CUDA graphs: torch._inductor.cudagraph_trees and torch.cuda.graph."""
