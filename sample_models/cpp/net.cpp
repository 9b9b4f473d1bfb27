// A C++ frontend module with a nested child, a layer called twice, a buffer and a tied weight.
#include <torch/extension.h>

struct Block : torch::nn::Module {
  Block()
      : fc(register_module("fc", torch::nn::Linear(4, 4))),
        norm(register_module("norm", torch::nn::BatchNorm1d(4))) {}

  torch::Tensor forward(torch::Tensor x) { return norm(fc(x).relu()); }

  torch::nn::Linear fc;
  torch::nn::BatchNorm1d norm;
};

struct Net : torch::nn::Module {
  Net()
      : last(register_module("last", torch::nn::Linear(4, 4))),
        block(register_module("block", std::make_shared<Block>())) {
    register_parameter("tied", last->weight);
  }

  torch::Tensor forward(torch::Tensor x) { return last(last(block->forward(x))); }

  void grow(const std::string& name) { register_parameter(name, torch::ones({3})); }

  torch::nn::Linear last;
  std::shared_ptr<Block> block;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  torch::python::bind_module<Net>(m, "Net").def(py::init<>()).def("grow", &Net::grow);
  m.def("save_new", [](const std::string& path) { torch::save(std::make_shared<Net>(), path); });
}
