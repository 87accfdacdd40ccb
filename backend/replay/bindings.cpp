// What torch_ort.jit calls.

#include <torch/library.h>

#include "backend/engine/settings.h"
#include "backend/replay/recorder.h"

namespace torch_ort::backend {
namespace {

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.def("is_strict", [] { return settings().strict; });
  m.class_<Recording>("Recording")
      .def("replay", &Recording::replay)
      .def("difference", &Recording::difference)
      .def("answers", &Recording::answers)
      .def("bytes", &Recording::bytes)
      .def_static("signature_of",
                  [](const std::vector<at::Tensor>& tensors) { return signature_of(tensors); });
  m.class_<Recorder>("Recorder")
      .def(torch::init<std::vector<at::Tensor>, std::vector<at::Tensor>, int64_t>())
      .def("stop", &Recorder::stop)
      .def("finish", &Recorder::finish)
      .def("complete", &Recorder::complete)
      .def("watch_results", &Recorder::watch_results)
      .def("uses", &Recorder::uses)
      .def("has_survivors", &Recorder::has_survivors)
      .def("watched_line", &Recorder::watched_line);
}

}  // namespace
}  // namespace torch_ort::backend
