"""PyG's models, in the loops of its examples, on digits as graphs."""

import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import grid

import layerwatch
from benchmarks.detection import data
from benchmarks.mistakes.setups import Job, stack


class Network(nn.Module):
    def __init__(self, body, last, pools) -> None:
        super().__init__()
        self.body, self.last, self.pools = body, last, pools

    def forward(self, graph):
        x = self.body(graph.x, graph.edge_index)
        return self.last(gnn.global_mean_pool(x, graph.batch) if self.pools else x)


def one_graph():
    """Each digit is a node, with an edge to its nearest."""
    images, digits = (each[:400] for each in data.digits())
    x = images.flatten(1)
    nearest = torch.cdist(x, x).topk(4, largest=False).indices
    edges = torch.stack([nearest.flatten(), torch.arange(len(x)).repeat_interleave(4)])
    return [Data(x, edges, y=digits)]


def many_graphs():
    """Each digit is a graph of its pixels."""
    edges, places = grid(8, 8)
    pairs = zip(*data.digits(), strict=True)
    return [Data(torch.cat([x.view(-1, 1), places / 7], 1), edges, y=y[None]) for x, y in pairs]


def train(
    job: Job,
    kind=gnn.GCN,
    graphs=one_graph,
    last=nn.Identity,
    loss=functional.cross_entropy,
    outputs=10,
):
    graphs = graphs()
    body = kind(graphs[0].num_features, 32, 2, outputs, dropout=0.2)
    model = Network(body, last(), pools=len(graphs) > 1)
    optimizer, step = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4), 0
    with layerwatch.watch(model, optimizer, **job.options) as run:
        while step < job.steps:
            for graph in DataLoader(graphs, 16, shuffle=True):
                optimizer.zero_grad()
                loss(model(graph), graph.y).backward()
                optimizer.step()
                step += 1
    return run


add = stack("PyG", train)
add("nodes, by convolution", last=lambda: nn.LogSoftmax(1), loss=functional.nll_loss)
add("nodes, by attention", kind=gnn.GAT)
add("whole graphs", kind=gnn.GraphSAGE, graphs=many_graphs)
add("logits into `nll_loss`", "wrong_loss", loss=functional.nll_loss)
add(
    "a softmax over the nodes",
    "wrong_loss",
    last=lambda: nn.LogSoftmax(0),
    loss=functional.nll_loss,
)
add("a softmax before the loss", "wrong_loss", last=lambda: nn.Softmax(1))
add(
    "an error that broadcasts",
    "wrong_loss",
    graphs=many_graphs,
    outputs=1,
    loss=lambda p, y: functional.l1_loss(p, y / 9),
)
