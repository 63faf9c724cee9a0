// The batch builders of fastrec._C.
#include <cmath>
#include <numeric>

#include "arrays.h"
#include "batches.h"
#include "lanes.h"

namespace fastrec {
namespace {

class Batcher {
 public:
  Batcher(const Array& items, const Array& offsets, const Array& first_target, Index batch_size,
          Index window, bool split, std::optional<std::uint64_t> seed)
      : owner_(items), items_(input<std::int32_t>(items, "items", {items.size()})) {
    const Index sessions = offsets.size() - 1;
    const Index* bounds = checked_offsets(offsets, items.size());
    const Index* first = input<Index>(first_target, "first_target", {sessions});
    require(batch_size > 0, "batch_size must be at least 1");
    require(window > 0, "window must be at least 1");
    py::gil_scoped_release release;
    plan_.emplace(bounds, first, sessions, batch_size, window, split, seed);
  }

  Index size() const { return plan_->size(); }
  Index targets() const { return plan_->targets(); }

  py::tuple get(Index batch) const {
    if (batch < 0 || batch >= size()) throw py::index_error("batch index out of range");
    const BatchShape n = plan_->shape(batch);
    py::array_t<Index> items(n.events), offsets(n.sessions + 1), start(n.targets), stop(n.targets);
    py::array_t<Index> history({n.targets, n.window}), target(n.targets), sources(n.sessions);
    py::array_t<bool> repeat(n.targets);
    const BatchArrays out{items.mutable_data(),  offsets.mutable_data(), start.mutable_data(),
                          stop.mutable_data(),   history.mutable_data(), target.mutable_data(),
                          repeat.mutable_data(), sources.mutable_data()};
    {
      py::gil_scoped_release release;
      plan_->fill(batch, items_, n.window, out);
    }
    return py::make_tuple(items, offsets, start, stop, history, target, repeat, sources);
  }

 private:
  Array owner_;
  const std::int32_t* items_;
  std::optional<BatchPlan> plan_;
};

// One pass, for one thread at a time.
class Lanes {
 public:
  Lanes(const Array& items, const Array& offsets, const Array& first_target, const Array& order,
        Index lanes)
      : owners_{items, offsets, first_target} {
    const Index sessions = offsets.size() - 1;
    const Index* bounds = checked_offsets(offsets, items.size());
    const Index* listed = input<Index>(order, "order", {sessions});
    require(inside(listed, sessions, sessions), "order must list sessions of the log");
    walk_.emplace(input<std::int32_t>(items, "items", {items.size()}), bounds,
                  input<Index>(first_target, "first_target", {sessions}),
                  std::vector<Index>(listed, listed + sessions), lanes);
  }

  // Up to `most` steps of equal width. After the last, none.
  py::tuple next(Index most) {
    const Shape shape{most, walk_->width()};
    py::array_t<Index> items(shape), target(shape), lane(shape);
    py::array_t<bool> reset(shape);
    const py::slice walked(0,
                           walk_->fill(most, {items.mutable_data(), target.mutable_data(),
                                              lane.mutable_data(), reset.mutable_data()}),
                           1);
    return py::make_tuple(items[walked], target[walked], lane[walked], reset[walked]);
  }

 private:
  Array owners_[3];
  std::optional<LaneWalk> walk_;
};

AliasTable alias_table(const Array& weights) {
  const Index count = weights.size();
  const double* data = input<double>(weights, "weights", {count});
  const double total = std::accumulate(data, data + count, 0.0);
  require(count <= INT32_MAX && total > 0 && std::isfinite(total) &&
              *std::min_element(data, data + count) >= 0,
          "weights must not be negative, and must have a finite sum above 0");
  py::gil_scoped_release release;
  return AliasTable(data, count);
}

py::array_t<Index> draw(const AliasTable& table, std::uint64_t seed, Index count) {
  py::array_t<Index> drawn(count);
  Index* out = drawn.mutable_data();
  {
    py::gil_scoped_release release;
    table.draw(seed, count, out);
  }
  return drawn;
}

}  // namespace

void bind_batches(py::module_& module) {
  py::class_<Batcher>(module, "Batcher")
      .def(py::init<const Array&, const Array&, const Array&, Index, Index, bool,
                    std::optional<std::uint64_t>>())
      .def("__len__", &Batcher::size)
      .def("__getitem__", &Batcher::get)
      .def_property_readonly("targets", &Batcher::targets);
  py::class_<Lanes>(module, "Lanes")
      .def(py::init<const Array&, const Array&, const Array&, const Array&, Index>())
      .def("next", &Lanes::next);
  py::class_<AliasTable>(module, "AliasTable").def(py::init(&alias_table)).def("draw", draw);
}

}  // namespace fastrec
