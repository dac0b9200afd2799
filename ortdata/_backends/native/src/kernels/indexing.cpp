// Picking by index, as an embedding does, and adding the gradient back.
#include "kernels/indexing.h"

#include "kernels/copy.h"

namespace ortdata {
namespace {

// A table of (outer, length, width), and its picked rows, of (outer, indices, width).
struct Lookup {
  explicit Lookup(Arguments& arguments)
      : table(arguments.dense(arguments.next_type())), indices(arguments.dense(Type::kInt64)) {
    require(table.rank == 3, "a table of three axes");
    outer = table.shape[0], length = table.shape[1], width = table.shape[2], count = indices.size();
    picked = arguments.dense(table.type, {outer, count, width});
  }

  View table, indices, picked;
  Int outer, length, width, count;
};

Kernel gather(Arguments& arguments) {
  const Lookup at(arguments);
  const int tasks = arguments.tasks(at.outer * at.count, 0.5 * at.picked.size());
  return [=](Context& context) {
    const Int* indices = context.data<Int>(at.indices);
    const Int bytes = at.width * size_of(at.table.type);
    check_indices(indices, at.count, at.length);
    if (at.picked.size() == 0) return;
    context.parallel(tasks, at.outer * at.count, [&](Share share) {
      Int table = share.first / at.count * at.length, position = share.first % at.count;
      for (Int row = share.first; row < share.last; ++row) {
        const Int source = table + from_start(indices[position], at.length);
        std::memcpy(context.bytes(at.picked) + row * bytes,
                    context.bytes(at.table) + source * bytes, bytes);
        if (++position == at.count) position = 0, table += at.length;
      }
    });
  };
}
ORTDATA_KERNEL(gather);

template <class T>
Kernel gather_gradient(Arguments& arguments) {
  const Lookup at(arguments);
  require(at.table.type == kTypeOf<T>, "floats");
  const int tasks =
      arguments.tasks(at.outer * at.length, 0.25 * (at.table.size() + at.picked.size()));
  return [=](Context& context) {
    const Int* indices = context.data<Int>(at.indices);
    check_indices(indices, at.count, at.length);
    if (at.table.size() == 0) return;
    // Each task owns some of the table's rows, and so adds to each in the order of the indices.
    context.parallel(tasks, at.outer * at.length, [&](Share share) {
      T* table = context.data<T>(at.table);
      std::fill(table + share.first * at.width, table + share.last * at.width, 0);
      for (Int outer = share.first / at.length; outer * at.length < share.last; ++outer) {
        const T* picked = context.data<T>(at.picked) + outer * at.count * at.width;
        for (Int i = 0; i < at.count; ++i) {
          const Int row = outer * at.length + from_start(indices[i], at.length);
          if (share.first <= row && row < share.last)
            add_row(picked + i * at.width, table + row * at.width, at.width);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(gather_gradient);

}  // namespace
}  // namespace ortdata
