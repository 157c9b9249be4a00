// Place eight queens so that none attacks another, through /v1/ask and /v1/tell in packed msgpack.
// Each row of the board is a categorical variable over the columns. Usage: queens [SEED]
#include <curl/curl.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <iostream>
#include <map>
#include <msgpack.hpp>
#include <random>
#include <string>
#include <vector>

constexpr size_t N = 8;
constexpr int MOST_STEPS = 2000;

// A packed tensor holds little-endian bytes, as x86 and ARM have them in memory.
struct Packed {
    std::string dtype;
    std::vector<size_t> shape;
    std::vector<char> data;
    MSGPACK_DEFINE_MAP(dtype, shape, data);
};

Packed pack(const std::vector<float>& values, std::vector<size_t> shape) {
    auto bytes = reinterpret_cast<const char*>(values.data());
    return {"float32", shape, {bytes, bytes + values.size() * sizeof(float)}};
}

template <class T>
std::vector<T> unpack(const Packed& tensor, const std::string& dtype) {
    if (tensor.dtype != dtype) throw std::runtime_error("unexpected dtype " + tensor.dtype);
    std::vector<T> values(tensor.data.size() / sizeof(T));
    std::memcpy(values.data(), tensor.data.data(), values.size() * sizeof(T));
    return values;
}

// A struct names the fields that it sends or wants. The others of a reply are skipped.
struct Ask {
    Packed logits;
    uint32_t seed;
    std::string run;
    int samples = 256;
    std::string estimator = "rloo";
    std::map<std::string, bool> reward = {{"deterministic", true}};
    MSGPACK_DEFINE_MAP(logits, seed, run, samples, estimator, reward);
};
struct Rows {
    std::string id;
    Packed samples;
    MSGPACK_DEFINE_MAP(id, samples);
};
struct Tell {
    std::string id;
    Packed rewards;
    MSGPACK_DEFINE_MAP(id, rewards);
};
struct Estimate {
    Packed gradient;
    double expected_reward;
    MSGPACK_DEFINE_MAP(gradient, expected_reward);
};

class Gradmill {
    // One handle keeps one connection open.
    CURL* curl = curl_easy_init();
    curl_slist* headers = curl_slist_append(nullptr, "Content-Type: application/msgpack");
    std::string url = "http://127.0.0.1:8000";

    static size_t collect(char* piece, size_t, size_t size, void* reply) {
        static_cast<std::string*>(reply)->append(piece, size);
        return size;
    }

public:
    Gradmill() {
        if (auto given = std::getenv("GRADMILL_URL")) url = given;
        url.erase(url.find_last_not_of('/') + 1);
        if (auto key = std::getenv("GRADMILL_API_KEY"))
            curl_slist_append(headers, ("Authorization: Bearer " + std::string(key)).c_str());
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    }

    ~Gradmill() {
        curl_easy_cleanup(curl);
        curl_slist_free_all(headers);
    }

    template <class Reply, class Request>
    Reply post(const std::string& path, const Request& request) {
        msgpack::sbuffer body;
        msgpack::pack(body, request);
        std::string reply;
        curl_easy_setopt(curl, CURLOPT_URL, (url + path).c_str());
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.data());
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, static_cast<long>(body.size()));
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
        if (auto fault = curl_easy_perform(curl))
            throw std::runtime_error(curl_easy_strerror(fault));
        long status;
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
        // An error is always a JSON problem document.
        if (status != 200) throw std::runtime_error(reply);
        return msgpack::unpack(reply.data(), reply.size())->template as<Reply>();
    }
};

int attacks(const int32_t* columns) {
    int count = 0;
    for (int row = 0; row < int(N); ++row)
        for (int above = 0; above < row; ++above) {
            int apart = std::abs(columns[row] - columns[above]);
            count += apart == 0 || apart == row - above;
        }
    return count;
}

int main(int argc, char** argv) try {
    Gradmill gradmill;
    std::mt19937 seeds(argc > 1 ? std::stoul(argv[1]) : 0);
    std::vector<float> logits(N * N);
    auto run = "eight queens, " + std::to_string(std::time(nullptr));
    for (int step = 0; step < MOST_STEPS; ++step) {
        // The logits can settle on a board where one attack remains. Then start afresh.
        if (step % 100 == 0) std::fill(logits.begin(), logits.end(), 0);

        Ask ask{pack(logits, {N, N}), uint32_t(seeds()), run};
        auto rows = gradmill.post<Rows>("/v1/ask", ask);
        auto boards = unpack<int32_t>(rows.samples, "int32");
        std::vector<float> rewards;
        for (size_t at = 0; at < boards.size(); at += N) rewards.push_back(-attacks(&boards[at]));
        Tell answer{rows.id, pack(rewards, {rewards.size()})};
        auto reply = gradmill.post<Estimate>("/v1/tell", answer);

        auto gradient = unpack<float>(reply.gradient, "float32");
        for (size_t i = 0; i < logits.size(); ++i) logits[i] += 2 * gradient[i];
        if (step % 10 == 0)
            std::cout << "step " << step << ": expected attacks " << -reply.expected_reward << "\n";

        size_t best = std::max_element(rewards.begin(), rewards.end()) - rewards.begin();
        if (rewards[best] == 0) {
            for (size_t row = 0; row < N; ++row)
                std::cout << std::string(N, '.').replace(boards[best * N + row], 1, "Q") << "\n";
            return 0;
        }
    }
    throw std::runtime_error("no solution found");
} catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
}
