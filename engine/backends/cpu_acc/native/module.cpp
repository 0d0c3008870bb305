// The Python face of the step loop.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "isa.h"
#include "multiply.h"
#include "packed.h"
#include "program.h"
#include "self_check.h"
#include "shortcut.h"

using namespace nanobind::literals;

namespace narrowcast {
namespace {

class BoundProgram {
  public:
    BoundProgram(int slot_count, const std::string& isa, int threads) {
        if (threads < 1) throw std::invalid_argument("a program needs at least one thread");
        program_.slot_count = slot_count;
        program_.kernels = &kernels_for(isa);
        program_.threads = threads;
    }

    void add_constant(int slot, DType dtype, Array array) {
        program_.constants.emplace_back(checked(slot), borrow(array, dtype));
        kept_alive_.push_back(std::move(array));
    }

    void add_input(int slot, DType dtype, bool is_cache) {
        if (is_cache) program_.cache_input = int(program_.inputs.size());
        program_.inputs.push_back(checked(slot));
        program_.input_dtypes.push_back(dtype);
    }

    void add_output(int slot) { program_.outputs.push_back(checked(slot)); }

    void add_step(std::string layer, const std::string& op, std::vector<int> inputs, std::vector<int> outputs,
                  std::vector<int> releases, DType dtype, const std::map<std::string, Shape>& integers,
                  const std::map<std::string, float>& numbers) {
        for (const auto* slots : {&inputs, &outputs, &releases})
            for (const int slot : *slots)
                if (slot != kAbsent || slots != &inputs) checked(slot);
        program_.steps.push_back({std::move(layer),
                                  find_operator(op),
                                  std::move(inputs),
                                  std::move(outputs),
                                  std::move(releases),
                                  dtype,
                                  {integers.begin(), integers.end()},
                                  {numbers.begin(), numbers.end()}});
    }

    void group_last_steps(size_t count, const std::string& op) {
        Step& first = program_.steps.at(program_.steps.size() - count);
        first.group_size = count;
        first.group = find_operator(op);
    }

    void add_body_to_last_step(const BoundProgram& body) {
        program_.steps.at(program_.steps.size() - 1).bodies.push_back(&body.program_);
    }

    nb::list run(const std::vector<Array>& arrays, Control& control, nb::handle observer) const {
        const std::vector<Tensor> feed = borrow_all(arrays);
        std::vector<Tensor> results;

        Observer observe;
        if (!observer.is_none())
            observe = [&](const Step& step, double ms, const std::vector<Tensor>& outputs) {
                const nb::gil_scoped_acquire gil;
                nb::list arrays;
                for (const Tensor& output : outputs) arrays.append(to_python(detach(output)));
                observer(step.layer, ms, arrays);
            };

        {
            const nb::gil_scoped_release without_gil;
            program_.run(feed, control, observe, [&](const std::vector<Tensor>& outputs) {
                for (const Tensor& output : outputs) results.push_back(take(output));
            });
        }
        nb::list outputs;
        for (const Tensor& result : results) outputs.append(to_python(result));
        return outputs;
    }

    Shortcut shortcut() const { return Shortcut(program_); }

    void set_row_uses(std::vector<RowUse> uses) { row_uses_ = std::move(uses); }

    // Each request's outputs, lane after lane.
    nb::list run_packed(const std::vector<std::vector<std::vector<Array>>>& given, bool on_one_thread,
                        Control& control) const {
        if (row_uses_.size() != program_.steps.size()) throw std::invalid_argument("a step has no row use");
        std::vector<Lane> lanes(given.size());
        for (size_t index = 0; index < given.size(); ++index)
            for (const auto& arrays : given[index]) lanes[index].push_back(borrow_all(arrays));
        {
            const nb::gil_scoped_release without_gil;
            narrowcast::run_packed(program_, row_uses_, lanes, on_one_thread ? 1 : program_.threads, control,
                                   detach);
        }
        nb::list results;
        for (const Lane& lane : lanes)
            for (const Request& request : lane) {
                nb::list outputs;
                for (const Tensor& output : request) outputs.append(to_python(output));
                results.append(outputs);
            }
        return results;
    }

  private:
    std::vector<Tensor> borrow_all(const std::vector<Array>& arrays) const {
        if (arrays.size() != program_.input_dtypes.size())
            throw std::invalid_argument("wrong number of inputs");
        std::vector<Tensor> feed;
        for (size_t index = 0; index < arrays.size(); ++index)
            feed.push_back(borrow(arrays[index], program_.input_dtypes[index]));
        return feed;
    }

    int checked(int slot) const {
        if (slot < 0 || slot >= program_.slot_count) throw std::invalid_argument("a slot is out of range");
        return slot;
    }

    Program program_;
    std::vector<RowUse> row_uses_;
    std::vector<Array> kept_alive_;
};

using Strided = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void pack(const NumberedKernel& numbered, const Strided& matrix, const Bytes& panels) {
    const ProductKernel& kernel = *numbered.kernel;
    const Weights weights{matrix.data(), int64_t(matrix.shape(0)), int64_t(matrix.shape(1)), matrix.stride(0),
                          matrix.stride(1)};
    if (int64_t(matrix.itemsize()) != size_of(kernel.weights) ||
        int64_t(panels.size()) != packed_bytes(kernel, weights.depth, weights.columns))
        throw std::invalid_argument("the arrays do not suit the kernel");
    const nb::gil_scoped_release without_gil;
    pack_weights(kernel, weights, panels.data());
}

void bind_kernels(nb::module_& module) {
    nb::class_<InstructionSet>(module, "InstructionSet")
        .def_ro("name", &InstructionSet::name)
        .def_ro("base", &InstructionSet::base)
        .def_ro("fault", &InstructionSet::fault);
    using Kernel = const NumberedKernel&;
    nb::class_<NumberedKernel>(module, "ProductKernel")
        .def_ro("number", &NumberedKernel::number)
        .def_prop_ro("isa", [](Kernel self) { return self.set->name; })
        .def_prop_ro("format", [](Kernel self) { return self.kernel->format; })
        .def_prop_ro("rows", [](Kernel self) { return self.kernel->rows; })
        .def_prop_ro("reads_windows", [](Kernel self) { return self.kernel->reads_windows; })
        .def_prop_ro("attends", [](Kernel self) { return self.kernel->attend != nullptr; })
        .def("packed_bytes", [](Kernel self, int64_t depth,
                                int64_t columns) { return packed_bytes(*self.kernel, depth, columns); })
        .def("pack", pack)
        .def("time_convolution",
             [](Kernel self, int64_t depth) {
                 return time_convolution(*self.set->vectors, *self.kernel, depth);
             })
        .def("time", [](Kernel self) { return time_product(*self.set->vectors, *self.kernel); });
    module.def("supported_isas", supported_isas);
    module.def("instruction_sets", instruction_sets);
    module.def("product_kernels", product_kernels);
}

void bind_enums(nb::module_& module) {
    nb::enum_<DType>(module, "DType")
        .value("float32", DType::Float32)
        .value("float16", DType::Float16)
        .value("bfloat16", DType::BFloat16)
        .value("int64", DType::Int64)
        .value("int32", DType::Int32)
        .value("int8", DType::Int8)
        .value("uint8", DType::UInt8)
        .value("bool", DType::Bool);
    nb::enum_<Screen>(module, "Screen")
        .value("nothing", Screen::Nothing)
        .value("nan", Screen::NaN)
        .value("non_finite", Screen::NonFinite);
    nb::class_<Widths>(module, "Widths")
        .def(nb::init<>())
        .def("choose", &Widths::choose)
        .def("learn", &Widths::learn);

    nb::enum_<RowUse>(module, "RowUse")
        .value("Apart", RowUse::Apart)
        .value("Follows", RowUse::Follows)
        .value("Leads", RowUse::Leads);
    nb::enum_<Unary>(module, "Unary")
        .value("Abs", Unary::Abs)
        .value("Clip", Unary::Clip)
        .value("Erf", Unary::Erf)
        .value("Exp", Unary::Exp)
        .value("Gelu", Unary::Gelu)
        .value("GeluTanh", Unary::GeluTanh)
        .value("HardSigmoid", Unary::HardSigmoid)
        .value("HardSwish", Unary::HardSwish)
        .value("LeakyRelu", Unary::LeakyRelu)
        .value("Neg", Unary::Neg)
        .value("Reciprocal", Unary::Reciprocal)
        .value("Relu", Unary::Relu)
        .value("Sigmoid", Unary::Sigmoid)
        .value("Sqrt", Unary::Sqrt)
        .value("Tanh", Unary::Tanh);
}

}  // namespace
}  // namespace narrowcast

NB_MODULE(_native, module) {
    using namespace narrowcast;
    nb::set_leak_warnings(false);  // Networks may well be alive when the interpreter exits.
    bind_enums(module);
    nb::exception<BadData>(module, "BadData");
    nb::exception<OverLimit>(module, "OverLimit");
    nb::exception<Cancelled>(module, "Cancelled");
    bind_kernels(module);

    nb::class_<Control>(module, "Control")
        .def(nb::init<>())
        .def_rw("max_bytes", &Control::max_bytes)
        .def_ro("overflowed_layer", &Control::overflowed_layer)
        .def("cancel", [](Control& control) { control.cancelled = true; });

    nb::class_<BoundProgram>(module, "Program")
        .def(nb::init<int, const std::string&, int>(), "slot_count"_a, "isa"_a, "threads"_a)
        .def("add_constant", &BoundProgram::add_constant)
        .def("add_input", &BoundProgram::add_input, "slot"_a, "dtype"_a, "is_cache"_a = false)
        .def("add_output", &BoundProgram::add_output)
        .def("add_step", &BoundProgram::add_step)
        .def("group_last_steps", &BoundProgram::group_last_steps)
        .def("add_body_to_last_step", &BoundProgram::add_body_to_last_step, nb::keep_alive<1, 2>())
        .def("shortcut", &BoundProgram::shortcut, nb::keep_alive<0, 1>())
        .def("set_row_uses", &BoundProgram::set_row_uses)
        .def("run_packed", &BoundProgram::run_packed)
        .def("run", &BoundProgram::run, "inputs"_a, "control"_a, "observer"_a = nb::none());

    nb::class_<Shortcut>(module, "Shortcut")
        .def("add_input", &Shortcut::add_input, "name"_a, "numpy_dtype"_a, "dtype"_a, "shape"_a.none(),
             "position"_a)
        .def("add_output", &Shortcut::add_output, "name"_a.none(), "numpy_dtype"_a, "position"_a, "screen"_a,
             "first_column"_a)
        .def("run", &Shortcut::run, "feed"_a.none(), "control"_a.none());
}
