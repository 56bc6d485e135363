// The other side of kernelgauge_module.h. It is linked into each extension that uses that header.
// Arguments, overloads, errors and docstrings all go through pybind11's and torch's own code.
#include "kernelgauge_slim.h"
#include "kernelgauge_module.h"

#include <c10/util/ScopeExit.h>

namespace kernelgauge {
namespace {

namespace detail = pybind11::detail;

struct alignas(16) Storage {
  char bytes[160];
};

// What the binder does with a value of one type, which lives in a Storage.
struct Type {
  const char* as_argument;
  const char* as_result;
  // The value's address, or null if the object is of another type.
  void* (*load)(Storage&, pybind11::handle, bool may_convert);
  void (*unload)(Storage&);
  // Also destroys the value.
  pybind11::handle (*cast)(Storage&);
};

template <class T>
Type type_of() {
  if constexpr (std::is_void_v<T>) {
    return {"", "None", nullptr, nullptr,
            [](Storage&) -> pybind11::handle { return pybind11::none().release(); }};
  } else {
    using Caster = detail::make_caster<T>;
    struct Loaded {
      Caster caster;  // an IntArrayRef points into it
      T value;
    };
    static_assert(sizeof(Loaded) <= sizeof(Storage));
    static constexpr auto as_argument = detail::argument_loader<T>::arg_names;
    static constexpr auto as_result = Caster::name;
    auto load = [](Storage& storage, pybind11::handle object, bool may_convert) -> void* {
      Loaded* loaded = new (&storage) Loaded();
      auto guard = c10::make_scope_exit([&] { loaded->~Loaded(); });
      if (!loaded->caster.load(object, may_convert)) return nullptr;
      loaded->value = detail::cast_op<T>(std::move(loaded->caster));
      guard.release();
      return &loaded->value;
    };
    auto unload = [](Storage& storage) { reinterpret_cast<Loaded&>(storage).~Loaded(); };
    auto cast = [](Storage& storage) -> pybind11::handle {
      T& value = reinterpret_cast<T&>(storage);
      auto guard = c10::make_scope_exit([&] { value.~T(); });
      return Caster::cast(std::move(value), pybind11::return_value_policy::move, {});
    };
    return {as_argument.text, as_result.text, load, unload, cast};
  }
}

template <class... T>
const Type* types_of(List<T...>) {
  static const Type types[] = {type_of<T>()...};
  return types;
}

void call_translating_errors(const Function& function, void** arguments, void* result) {
  HANDLE_TH_ERRORS
  function.call(function.address, arguments, result);
  END_HANDLE_TH_ERRORS_PYBIND
}

pybind11::handle dispatch(detail::function_call& call) {
  const auto& function = *static_cast<const Function*>(call.func.data[0]);
  const Type* types = types_of(Bindable{});
  Storage result, storage[kMostArguments];
  void* arguments[kMostArguments];
  int loaded = 0;
  auto guard = c10::make_scope_exit([&] {
    while (loaded--) types[function.types[loaded + 1]].unload(storage[loaded]);
  });
  for (; loaded < function.count; ++loaded) {
    const Type& type = types[function.types[loaded + 1]];
    arguments[loaded] = type.load(storage[loaded], call.args[loaded], call.args_convert[loaded]);
    if (!arguments[loaded]) return PYBIND11_TRY_NEXT_OVERLOAD;
  }
  if (function.translates_errors) {
    call_translating_errors(function, arguments, &result);
  } else {
    function.call(function.address, arguments, &result);
  }
  return types[function.types[0]].cast(result);
}

struct Bound : pybind11::cpp_function {
  Bound(pybind11::handle module, const char* name, const Function& function, const char* doc) {
    const Type* types = types_of(Bindable{});
    std::string signature = "(";
    for (int at = 1; at <= function.count; ++at) {
      signature.append(at > 1 ? ", " : "").append(types[function.types[at]].as_argument);
    }
    signature.append(") -> ").append(types[function.types[0]].as_result);
    const pybind11::object earlier = pybind11::getattr(module, name, pybind11::none());
    auto record = make_function_record();
    record->data[0] = new Function(function);
    record->free_data = [](detail::function_record* it) {
      delete static_cast<Function*>(it->data[0]);
    };
    record->impl = dispatch;
    record->nargs_pos = function.count;
    record->name = const_cast<char*>(name);
    record->doc = const_cast<char*>(doc);
    record->scope = module;
    record->sibling = earlier;
    const std::type_info* const no_classes[] = {nullptr};
    initialize_generic(std::move(record), signature.c_str(), no_classes, function.count);
  }
};

}  // namespace

void Module::Doc::operator=(const char* text) { pybind11::handle(module).doc() = text; }

Module& Module::def(const char* name, Function function, const char* doc) {
  pybind11::setattr(module, name, Bound(module, name, function, doc));
  return *this;
}

}  // namespace kernelgauge

PYBIND11_MODULE(kernelgauge_extension, real) {
  kernelgauge::Module module{real.ptr()};
  kernelgauge_define(module);
}
