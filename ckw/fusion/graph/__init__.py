"""The graph of micro-ops, which tracing makes and lowering takes apart."""

from ckw.fusion.graph.nodes import *
from ckw.ir.node import postorder as postorder
