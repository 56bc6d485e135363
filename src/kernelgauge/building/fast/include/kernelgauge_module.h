// Stands in for pybind11 in a module that only defines plain functions. It describes them to
// binder.cpp, which has the real pybind11 and is compiled once. Anything else fails to compile.
#pragma once
#include <torch/types.h>

struct _object;

#pragma GCC visibility push(hidden)
namespace kernelgauge {

template <class... T>
struct List {};

using Tensor = at::Tensor;
using Bindable = List<
    void, Tensor, bool, int, long, long long, unsigned, unsigned long, float, double, std::string,
    std::optional<Tensor>, at::IntArrayRef, std::vector<Tensor>, std::vector<int>,
    std::vector<long>, std::vector<float>, std::vector<double>, std::tuple<int, int>,
    std::tuple<int, int, int>, std::tuple<Tensor, Tensor>, std::tuple<Tensor, Tensor, Tensor>,
    std::tuple<Tensor, Tensor, Tensor, Tensor>>;

constexpr int kMostArguments = 48;

template <class T, class... Known>
constexpr int position(List<Known...>) {
  static_assert((__is_same(T, Known) || ...), "kernelgauge's binder lacks this type");
  int at = 0;
  (void)((__is_same(T, Known) || !++at) || ...);
  return at;
}

struct Function {
  void (*address)();
  // Constructs the result in place.
  void (*call)(void (*address)(), void** arguments, void* result);
  bool translates_errors;
  int count;
  // Positions in Bindable: the result's, and then the arguments'.
  int types[kMostArguments + 1];
};

template <class Result, class... Argument, size_t... at>
void call(Result (*function)(Argument...), void** arguments, void* result,
          std::index_sequence<at...>) {
  if constexpr (std::is_void_v<Result>) {
    function(static_cast<Argument&&>(*static_cast<std::decay_t<Argument>*>(arguments[at]))...);
  } else {
    new (result) Result(
        function(static_cast<Argument&&>(*static_cast<std::decay_t<Argument>*>(arguments[at]))...));
  }
}

template <class Result, class... Argument>
Function describe(Result (*function)(Argument...), bool translates_errors) {
  static_assert(sizeof...(Argument) <= kMostArguments, "too many for kernelgauge's binder");
  auto erased = [](void (*address)(), void** arguments, void* result) {
    kernelgauge::call(reinterpret_cast<Result (*)(Argument...)>(address), arguments, result,
                      std::index_sequence_for<Argument...>{});
  };
  return {reinterpret_cast<void (*)()>(function), erased, translates_errors, sizeof...(Argument),
          {position<Result>(Bindable{}), position<std::decay_t<Argument>>(Bindable{})...}};
}

struct Module {
  struct Doc {
    _object* module;
    void operator=(const char* text);
  };
  _object* module;

  Doc doc() { return {module}; }
  Module& def(const char* name, Function function, const char* doc = nullptr);
  template <class Callable>
  Module& def(const char* name, Callable function, const char* doc = nullptr) {
    return def(name, describe(+function, false), doc);
  }
};

}  // namespace kernelgauge

// The body of the user's module.
void kernelgauge_define(kernelgauge::Module& module);
#pragma GCC visibility pop

#ifndef PYBIND11_MODULE
#define PYBIND11_MODULE(name, variable) void kernelgauge_define(kernelgauge::Module& variable)

namespace torch {
template <class Callable>
kernelgauge::Function wrap_pybind_function(Callable function) {
  return kernelgauge::describe(+function, true);
}
}  // namespace torch
#endif
