"""The torch.compile back end.

`backend` receives an ATen graph. For each set of sizes, `partition` divides it into Fata's launches
and PyTorch's operators, `lowering` turns each launch into a tensor program with the operators'
rules (`rules`, `views`, `indices`, `products`), and `plan` joins them into a new FX graph, which
calls `launch`. Only `explain` and `explanation` can be imported without PyTorch."""
