#include "api/cpp_document.h"

#include <ATen/core/jit_type.h>

#include <cmath>

#include "base/error.h"
#include "internals/arguments.h"
#include "io/json.h"

namespace aliquot {
namespace {

Json to_json_value(const c10::IValue& value, const std::string& path, NamedTensors& tensors) {
  if (value.isNone()) return nullptr;
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble()) {
    const double number = value.toDouble();
    if (std::isfinite(number)) return number;
    return {{"$float", std::isnan(number) ? "nan" : concat(number)}};
  }
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return nullptr;
    tensors.push_back({path.substr(path.find('/') + 1), value.toTensor()});
    return {{"$tensor", tensors.back().name}};
  }
  Json items = Json::array();
  const auto add = [&](const c10::IValue& item) {
    return to_json_value(item, concat(path, "/", items.size()), tensors);
  };
  if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      items.push_back(add(item));
    }
    return value.isList() ? items : Json{{"$tuple", items}};
  }
  if (!value.isGenericDict()) fail(path, " is a ", value.tagKind(), ", which is not plain data");
  Json object = Json::object();
  for (const auto& entry : value.toGenericDict()) {
    items.push_back(Json::array({add(entry.key()), add(entry.value())}));
    const bool plain = entry.key().isString() && !entry.key().toStringRef().starts_with('$');
    if (plain) object[entry.key().toStringRef()] = items.back()[1];
  }
  return object.size() == items.size() ? object : Json{{"$dict", items}};
}

c10::IValue from_json_value(const Json& json, const std::map<std::string, at::Tensor>& tensors) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_string()) return json.get<std::string>();
  if (json.contains("$float")) return std::stod(json["$float"].get<std::string>());
  if (json.contains("$tensor")) {
    const auto found = tensors.find(json["$tensor"]);
    return found == tensors.end() ? c10::IValue() : found->second;
  }
  if (json.is_array() || json.contains("$tuple")) {
    BoxedList list(c10::AnyType::get());
    for (const Json& item : json.is_array() ? json : json["$tuple"]) {
      list.push_back(from_json_value(item, tensors));
    }
    return json.is_array() ? c10::IValue(list) : c10::ivalue::Tuple::create(list.vec());
  }
  BoxedDict dict(c10::AnyType::get(), c10::AnyType::get());
  if (json.contains("$dict")) {
    for (const Json& pair : json["$dict"]) {
      dict.insert(from_json_value(pair.at(0), tensors), from_json_value(pair.at(1), tensors));
    }
  } else {
    for (const auto& [key, item] : json.items()) dict.insert(key, from_json_value(item, tensors));
  }
  return dict;
}

}  // namespace

Document to_document(const Fields& fields, const std::string& what) {
  if (fields.empty()) return {};
  Document document;
  Json json = Json::object();
  for (const auto& [name, value] : fields) {
    if (name.starts_with('$')) fail("the key '", name, "' of ", what, " may not begin with $");
    json[name] = to_json_value(value, concat(what, "/", name), document.tensors);
  }
  try {
    document.json = json.dump();
  } catch (const Json::exception&) {
    fail(what, " has a string that is not UTF-8; save raw bytes as a tensor");
  }
  parse_json(document.json, what);  // What could not be read again must not be saved.
  return document;
}

Fields from_document(const Document& document) {
  if (document.json.empty()) return {};
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [name, tensor] : document.tensors) tensors[name] = tensor;
  const Json json = parse_json(document.json, "a document in the checkpoint");
  Fields fields;
  for (const auto& [name, value] : json.items()) fields[name] = from_json_value(value, tensors);
  return fields;
}

}  // namespace aliquot
