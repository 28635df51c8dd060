// Instantiates much of the standard library, for the sake of its names.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace {
struct Shape {
	virtual ~Shape() = default;
	virtual bool operator<(const Shape &) const { return false; }
};
}

int main(int argc, char **argv)
{
	std::map<std::string, std::vector<int>> lengths;
	std::function<bool(int, int)> later = [](int a, int b) { return a > b; };

	for (int n = 0; n < argc; n++)
		lengths[argv[n]].push_back(n);
	for (auto &[word, places] : lengths)
		std::sort(places.begin(), places.end(), later);
	std::cout << (Shape() < Shape()) << lengths.size() << std::endl;
}
