// 1:1 verification with an export bundle, on ONNX Runtime's C++ API. docs/bundle.md has the build command.
// Exits with 0 if the probe is accepted, 1 if it is rejected, and 2 on an error.

#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

// Reads an 8-bit binary PGM file into a new tensor of `shape`, which is {1, 1, height, width}.
Ort::Value ReadFrame(const std::string& path, const std::vector<int64_t>& shape) {
  std::ifstream file(path, std::ios::binary);
  auto read_field = [&file] {
    std::string field, comment;
    while (file >> field && field[0] == '#') std::getline(file, comment);
    return field;
  };
  const std::string width = std::to_string(shape[3]), height = std::to_string(shape[2]);
  const bool is_valid = read_field() == "P5" && read_field() == width && read_field() == height && read_field() == "255";
  auto frame = Ort::Value::CreateTensor<uint8_t>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  if (!is_valid || !file.ignore(1).read(frame.GetTensorMutableData<char>(), shape[2] * shape[3])) {
    throw std::runtime_error(path + " is not an 8-bit binary PGM file of " + width + "x" + height + " pixels");
  }
  return frame;
}

// Compares the first of `frame_paths` with the others, prints the decision, and returns whether it is accepted.
bool VerifyProbe(const std::string& bundle_directory, const std::vector<std::string>& frame_paths) {
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.AddConfigEntry("session.x64quantprecision", "1");  // keeps an int8 model exact without VNNI
  Ort::Session extractor(environment, (bundle_directory + "/extractor.onnx").c_str(), options);
  Ort::Session verifier(environment, (bundle_directory + "/verifier.onnx").c_str(), options);
  const auto frame_shape = extractor.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  const int64_t template_size = verifier.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape()[1];

  std::vector<float> templates;
  for (const std::string& path : frame_paths) {
    const char *input_names[] = {"frame"}, *output_names[] = {"template", "status"};
    const Ort::Value frame = ReadFrame(path, frame_shape);
    const auto outputs = extractor.Run(Ort::RunOptions(), input_names, &frame, 1, output_names, 2);
    if (const int status = *outputs[1].GetTensorData<int32_t>(); status != 0) {
      std::printf("reject status=%d %s\n", status, path.c_str());
      return false;
    }
    const float* values = outputs[0].GetTensorData<float>();
    templates.insert(templates.end(), values, values + template_size);
  }

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto wrap_templates = [&](int64_t first_index, int64_t count) {
    const int64_t shape[] = {count, template_size};
    return Ort::Value::CreateTensor(memory, &templates[first_index * template_size], count * template_size, shape, 2);
  };
  const char *input_names[] = {"probe_template", "reference_templates"};
  const char* output_names[] = {"accepted", "print_score", "score"};
  const Ort::Value inputs[] = {wrap_templates(0, 1), wrap_templates(1, frame_paths.size() - 1)};
  const auto outputs = verifier.Run(Ort::RunOptions(), input_names, inputs, 2, output_names, 3);
  const bool is_accepted = *outputs[0].GetTensorData<int32_t>() == 1;
  std::printf("%s print_score=%.2f score=%.2f\n", is_accepted ? "accept" : "reject",
              *outputs[1].GetTensorData<float>(), *outputs[2].GetTensorData<float>());
  return is_accepted;
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("Usage: verify BUNDLE_DIRECTORY PROBE.pgm REFERENCE.pgm...");
  return VerifyProbe(argv[1], {argv + 2, argv + argc}) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
