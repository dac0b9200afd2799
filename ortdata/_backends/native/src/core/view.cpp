#include "core/view.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace ortdata {

void fail(const char* format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  throw Error{text};
}

void merge_axes(std::initializer_list<View*> views, int least) {
  const View first = **views.begin();
  int rank = 0;
  for (int axis = 0; axis < first.rank; ++axis) {
    const Int length = first.shape[axis];
    if (length == 1) continue;
    bool joins = rank > 0;
    for (View* view : views) {
      joins = joins && view->strides[rank - 1] == view->strides[axis] * length;
    }
    rank += !joins;
    for (View* view : views) {
      view->shape[rank - 1] = joins ? view->shape[rank - 1] * length : length;
      view->strides[rank - 1] = view->strides[axis];
    }
  }
  const int added = std::max(least - rank, 0);
  for (View* view : views) {
    view->rank = rank + added;
    for (int axis = view->rank - 1; axis >= 0; --axis) {
      view->shape[axis] = axis < added ? 1 : view->shape[axis - added];
      view->strides[axis] = axis < added ? 0 : view->strides[axis - added];
    }
  }
}

void swap_axes(std::initializer_list<View*> views, int a, int b) {
  for (View* view : views) {
    std::swap(view->shape[a], view->shape[b]);
    std::swap(view->strides[a], view->strides[b]);
  }
}

void sort_axes(std::initializer_list<View*> views) {
  const View& first = **views.begin();
  for (int next = 1; next < first.rank; ++next) {
    for (int axis = next; axis > 0; --axis) {
      if (std::abs(first.strides[axis - 1]) >= std::abs(first.strides[axis])) break;
      swap_axes(views, axis - 1, axis);
    }
  }
}

}  // namespace ortdata
