#include "samebits/binding.h"

#include "adaln.h"

using samebits::Address;
using samebits::Dtype;
using namespace samebits::adaln;

SAMEBITS_STRUCT(Shape, int, int, int, int);
SAMEBITS_STRUCT(View, Address, Dtype, int64_t, int64_t, int64_t);
SAMEBITS_STRUCT(Tiling, int, int, int, int, int);
SAMEBITS_STRUCT(Index, Address, Dtype, int);
SAMEBITS_STRUCT(Tables, View, View, View, View);
SAMEBITS_STRUCT(Output, Address, Dtype, int64_t);
SAMEBITS_STRUCT(Forward, Shape, View, View, Tables, Index, bool, bool, float, Output, Output,
                Output, Address);
SAMEBITS_STRUCT(Backward, Shape, Address, View, View, Tables, bool, float, View, View, View, Output,
                Output);
SAMEBITS_STRUCT(TableGrads, Output, Output, Output, Output);
SAMEBITS_STRUCT(Partials, Address, Address, Address, Address, Address);

PYBIND11_MODULE(_C, module) {
  module.def("probe", &samebits::probe);
  module.def("forward", &forward);
  module.def("tile_gradients", &tile_gradients);
  module.def("token_gradients", &token_gradients);
  module.def("fold_tokens", &fold_tokens);
  module.def("fold_tiles", &fold_tiles);
}
