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
  const Schedule schedule = arguments.schedule(at.outer * at.count, 0.5 * at.picked.size());
  return [=](Context& context) {
    const Int* indices = context.data<Int>(at.indices);
    const Int bytes = at.width * size_of(at.table.type);
    check_indices(indices, at.count, at.length);
    if (at.picked.size() == 0) return;
    context.parallel(schedule, [&](Tiles tiles) {
      Int table = tiles.first / at.count * at.length, position = tiles.first % at.count;
      for (Int row = tiles.first; row < tiles.last; ++row) {
        const Int source = table + from_start(indices[position], at.length);
        std::memcpy(context.bytes(at.picked) + row * bytes,
                    context.bytes(at.table) + source * bytes, bytes);
        if (++position == at.count) position = 0, table += at.length;
      }
    });
  };
}
ORTDATA_KERNEL(gather);

// Each task reads all the indices to find its own, so a thread gets only one.
Schedule scanning_schedule(const Arguments& arguments, Int rows, double work) {
  const int threads = arguments.schedule(rows, work).threads;
  return {rows, threads, threads};
}

template <class T>
Kernel gather_gradient(Arguments& arguments) {
  const Lookup at(arguments);
  require(at.table.type == kTypeOf<T>, "floats");
  const Schedule schedule = scanning_schedule(arguments, at.outer * at.length,
                                              0.25 * (at.table.size() + at.picked.size()));
  return [=](Context& context) {
    const Int* indices = context.data<Int>(at.indices);
    check_indices(indices, at.count, at.length);
    if (at.table.size() == 0) return;
    // Each task owns some of the table's rows, and so adds to each in the order of the indices.
    context.parallel(schedule, [&](Tiles tiles) {
      T* table = context.data<T>(at.table);
      std::fill(table + tiles.first * at.width, table + tiles.last * at.width, 0);
      for (Int outer = tiles.first / at.length; outer * at.length < tiles.last; ++outer) {
        const T* picked = context.data<T>(at.picked) + outer * at.count * at.width;
        for (Int i = 0; i < at.count; ++i) {
          const Int row = outer * at.length + from_start(indices[i], at.length);
          if (tiles.first <= row && row < tiles.last)
            add_row(picked + i * at.width, table + row * at.width, at.width);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(gather_gradient);

// Writes or adds each update to a table, at its own place but along `axis`, where it has an index.
// Updates may meet, so they are made in order on one thread.
Kernel scatter(Arguments& arguments) {
  const View table = arguments.dense(arguments.next_type());
  const View indices = arguments.dense(Type::kInt64), updates = arguments.dense(table.type);
  const Int axis = arguments.integer();
  const bool adds = arguments.integer();
  require(indices.size() == updates.size() && updates.rank == table.rank && 0 <= axis &&
              axis < table.rank,
          "an index for each update");
  // Where each update would go with an index of zero.
  View places = updates;
  for (int at = 0; at < table.rank; ++at) {
    require(at == axis || updates.shape[at] <= table.shape[at], "updates that fit their table");
    places.strides[at] = at == axis ? 0 : table.size(at + 1);
  }
  merge_axes({&places}, 1);
  return [=](Context& context) {
    const Int *index = context.data<Int>(indices), count = indices.size();
    const Int length = table.shape[axis], stride = table.size(axis + 1), last = places.rank - 1;
    check_indices(index, count, length);
    with_type(table.type, [&](auto zero) {
      using T = decltype(zero);
      const T* update = context.data<T>(updates);
      for (Int done = 0, row = 0; done < count; ++row) {
        T* first = context.data<T>(table) + places.offset_of(row, last);
        for (Int i = 0; i < places.shape[last]; ++i, ++done) {
          T& to = first[i * places.strides[last] + from_start(index[done], length) * stride];
          to = adds ? to + update[done] : update[done];
        }
      }
    });
  };
}
ORTDATA_KERNEL(scatter);

// The same gradient as the used rows alone, in ascending order, and their numbers. Any room that is
// left over holds zeros, under the last row's number.
template <class T>
Kernel row_sums(Arguments& arguments) {
  const View picked = arguments.dense(kTypeOf<T>);
  const Int count = picked.shape[0], width = picked.shape[1];
  const View indices = arguments.dense(Type::kInt64, {count});
  const Int length = arguments.integer(), room = std::min(count, length);
  require(picked.rank == 2 && length >= 0, "a matrix");
  const View sums = arguments.dense(picked.type, {room, width});
  const View rows = arguments.dense(Type::kInt64, {room});
  // A bit for each of 64 rows, and the used rows before those. This is quicker than sorting.
  struct Marks {
    std::uint64_t bits;
    Int before;
  };
  const Int words = ceil_div(length, 64);
  const Workspace workspace = arguments.workspace(1, words * sizeof(Marks));
  const Schedule schedule = scanning_schedule(arguments, room, 0.5 * picked.size());
  return [=](Context& context) {
    const Int* index = context.data<Int>(indices);
    check_indices(index, count, length);
    Marks* const marks = context.data<Marks>(workspace, 0);
    std::fill_n(marks, words, Marks{});
    for (Int i = 0; i < count; ++i) {
      const Int row = from_start(index[i], length);
      marks[row / 64].bits |= 1ull << row % 64;
    }
    Int *const numbers = context.data<Int>(rows), used = 0;
    for (Int word = 0; word < words; ++word) {
      marks[word].before = used;
      for (std::uint64_t bits = marks[word].bits; bits; bits &= bits - 1) {
        numbers[used++] = word * 64 + __builtin_ctzll(bits);
      }
    }
    std::fill(numbers + used, numbers + room, length - 1);
    context.parallel(schedule, [&](Tiles tiles) {
      T* const to = context.data<T>(sums);
      std::fill(to + tiles.first * width, to + tiles.last * width, 0);
      for (Int i = 0; i < count; ++i) {
        const Int row = from_start(index[i], length);
        const Marks near = marks[row / 64];
        const Int place = near.before + __builtin_popcountll(near.bits & ((1ull << row % 64) - 1));
        if (tiles.first <= place && place < tiles.last) {
          add_row(context.data<T>(picked) + i * width, to + place * width, width);
        }
      }
    });
  };
}
ORTDATA_FLOAT_KERNEL(row_sums);

}  // namespace
}  // namespace ortdata
