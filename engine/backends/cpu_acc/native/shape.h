#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <utility>

namespace narrowcast {

// Sizes, strides or axes, with std::vector's interface. A few lie in the object itself: a step copies many
// such lists, and allocating them took a third of a small model's time.
class Shape {
  public:
    using value_type = int64_t;

    Shape() {}
    explicit Shape(size_t count, int64_t value = 0) { insert(end(), count, value); }
    template <std::forward_iterator Iterator>
    Shape(Iterator first, Iterator last) {
        insert(end(), first, last);
    }
    Shape(std::initializer_list<int64_t> values) : Shape(values.begin(), values.end()) {}
    Shape(const Shape& other) { *this = other; }
    Shape(Shape&& other) noexcept { *this = std::move(other); }

    Shape& operator=(const Shape& other) {
        if (this == &other) return *this;
        if (heap_ || other.heap_) return assign(other.begin(), other.end()), *this;
        std::copy_n(other.own_, kOwn, own_);
        size_ = other.size_;
        return *this;
    }

    Shape& operator=(Shape&& other) noexcept {
        std::copy_n(other.own_, kOwn, own_);
        heap_ = std::move(other.heap_);
        size_ = std::exchange(other.size_, 0);
        capacity_ = std::exchange(other.capacity_, kOwn);
        return *this;
    }

    bool operator==(const Shape& other) const {
        return std::equal(begin(), end(), other.begin(), other.end());
    }

    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    int64_t* data() { return heap_ ? heap_.get() : own_; }
    const int64_t* data() const { return heap_ ? heap_.get() : own_; }
    int64_t* begin() { return data(); }
    const int64_t* begin() const { return data(); }
    int64_t* end() { return data() + size_; }
    const int64_t* end() const { return data() + size_; }
    int64_t& operator[](size_t index) { return data()[index]; }
    const int64_t& operator[](size_t index) const { return data()[index]; }
    int64_t& back() { return end()[-1]; }
    const int64_t& back() const { return end()[-1]; }
    int64_t at(size_t index) const {
        if (index >= size_) throw std::out_of_range("a list of sizes is too short");
        return data()[index];
    }

    void clear() { size_ = 0; }
    void push_back(int64_t value) { *make_room(end(), 1) = value; }
    void insert(const int64_t* place, int64_t value) { *make_room(place, 1) = value; }
    void insert(const int64_t* place, size_t count, int64_t value) {
        std::fill_n(make_room(place, count), count, value);
    }
    // The values must lie elsewhere.
    template <std::forward_iterator Iterator>
    void insert(const int64_t* place, Iterator first, Iterator last) {
        std::copy(first, last, make_room(place, std::distance(first, last)));
    }
    void insert(const int64_t* place, std::initializer_list<int64_t> values) {
        insert(place, values.begin(), values.end());
    }
    void assign(auto first, auto second) {
        clear();
        insert(end(), first, second);
    }
    void erase(int64_t* place) { size_ = std::copy(place + 1, end(), place) - begin(); }
    void remove(int64_t value) { size_ = std::remove(begin(), end(), value) - begin(); }

    void reserve(size_t count) {
        if (count <= capacity_) return;
        const size_t capacity = std::max(count, 2 * capacity_);
        std::unique_ptr<int64_t[]> larger(new int64_t[capacity]);
        std::copy(begin(), end(), larger.get());
        heap_ = std::move(larger);
        capacity_ = capacity;
    }

  private:
    static constexpr size_t kOwn = 5;

    int64_t* make_room(const int64_t* place, size_t count) {
        const size_t index = place - begin();
        reserve(size_ + count);
        if (index < size_) std::copy_backward(begin() + index, end(), end() + count);
        size_ += count;
        return begin() + index;
    }

    int64_t own_[kOwn] = {};
    std::unique_ptr<int64_t[]> heap_;
    size_t size_ = 0, capacity_ = kOwn;
};

}  // namespace narrowcast
