"""A training script with one bug. Its loss falls all the same.

modinspect run sample_models/train.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU())
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        return self.head(self.body(x))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier(classes=1000)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    model.head = nn.Linear(32, 4)  # fine-tune for four classes

    for step in range(301):
        x = torch.randn(64, 16)
        loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
