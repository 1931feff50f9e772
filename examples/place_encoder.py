"""An input kind of your own: a place, typed as "latitude, longitude". Run it: python place_encoder.py [LM]"""

import random
import sys

import torch

import graftlm


@graftlm.register_encoder("place")
class Place(graftlm.Encoder):
    def parse(self, cell, origin):
        degrees = [float(part) for part in cell.split(",")]
        if len(degrees) != 2 or abs(degrees[0]) > 90:
            raise ValueError(f"{cell!r} is not a place. Write it as 48.9, 2.4")
        return degrees

    def build(self, width):
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.GELU(), torch.nn.Linear(64, 4 * width))

    def forward(self, values):
        angles = torch.tensor(values, device=self.device).deg2rad()
        return self.layers(torch.cat([angles.sin(), angles.cos()], 1)).unflatten(1, (4, -1))  # 4 vectors a row


if __name__ == "__main__":
    random.seed(0)
    places = [(random.choice((-1, 1)) * random.randint(20, 80), random.randint(-180, 180)) for _ in range(200)]
    rows = [{"where": f"{a}, {b}", "text": "Up north." if a > 0 else "Down south."} for a, b in places]
    lm = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    graftlm.train(rows, "text", "places", input="where:place", lm=lm, lr=2e-3, overwrite=True)
    for result in graftlm.load("places").generate([{"where": "59.9, 10.7"}, {"where": "-41.3, 174.8"}]):
        print(result.text)
